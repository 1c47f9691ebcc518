import json
import time

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from forechart.service.config import Client
from forechart.service.tokens import Authenticator, Refusal
from forechart.study.section import validated

ISSUER, ENDPOINT = "https://ehr.example.org", "https://cds.example.org/cds-services"


def test_a_refused_token_is_told_its_fault_in_words(tmp_path):
    key, other = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())
    public = jwt.algorithms.ECAlgorithm.to_jwk(key.public_key(), as_dict=True) | {"kid": "one"}
    (tmp_path / "keys.json").write_text(json.dumps({"keys": [public]}))
    client = validated(Client, {"issuer": ISSUER, "keys": "keys.json"}, folder=tmp_path, source="client")
    now = int(time.time())
    claims = {"iss": ISSUER, "aud": ENDPOINT, "iat": now, "exp": now + 900, "jti": "a"}
    for signer, changed, words in [
        (key, {"aud": "https://cds.example.org"}, "audience is not base_url followed by"),
        (key, {"exp": now - 900}, "has expired"),
        (key, {"iat": now + 600}, "dated in the future"),
        (other, {}, "signature does not match"),
    ]:
        token = jwt.encode(claims | changed, signer, "ES256", headers={"kid": "one"})
        with pytest.raises(Refusal, match=words):
            Authenticator([client], audit=None).authenticate(f"Bearer {token}", ENDPOINT)
