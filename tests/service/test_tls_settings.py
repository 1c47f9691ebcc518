from datetime import datetime

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from forechart.errors import InputError, StudyError
from forechart.service.app import check_tls_files
from forechart.service.config import Config, Tls
from forechart.study.section import validated

SETTINGS = {
    "timezone": "UTC",
    "base_url": "https://cds.example.org",
    "clients": {"issuer": "https://ehr.example.org", "keys": "keys.json"},
    "services": {"one": {"model": "model"}},
}


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "cds.example.org"])
def test_plain_http_beyond_the_loopback_is_refused_unless_a_proxy_is_declared(host, tmp_path):
    def config(**keys):
        return validated(Config, SETTINGS | keys, folder=tmp_path, source="service.toml")

    with pytest.raises(StudyError, match="behind_tls_proxy"):
        config(host=host)
    with pytest.raises(StudyError, match="base_url"):
        config(host=host, behind_tls_proxy=True, base_url=None)
    assert config(host=host, tls={"certificate": "service.crt", "key": "service.key"}).host == host
    assert config(host=host, behind_tls_proxy=True).host == host
    assert config().host == "127.0.0.1"


def test_an_unusable_certificate_or_key_is_named_with_its_fault(tmp_path):
    key, other = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=localhost")
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, datetime(2020, 1, 1), datetime(2040, 1, 1))
    signed = certificate.sign(key, hashes.SHA256())
    pem = (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8)
    files = {
        "good.crt": signed.public_bytes(serialization.Encoding.PEM),
        "der.crt": signed.public_bytes(serialization.Encoding.DER),
        "good.key": key.private_bytes(*pem, serialization.NoEncryption()),
        "other.key": other.private_bytes(*pem, serialization.NoEncryption()),
        "locked.key": key.private_bytes(*pem, serialization.BestAvailableEncryption(b"secret")),
    }
    for file, content in files.items():
        (tmp_path / file).write_bytes(content)

    def check(certificate, key):
        check_tls_files(validated(Tls, {"certificate": certificate, "key": key}, folder=tmp_path, source="tls"))

    check("good.crt", "good.key")
    for pair, words in {
        ("der.crt", "good.key"): "der.crt holds no certificate in PEM form",
        ("good.crt", "good.crt"): "good.crt holds no private key",
        ("good.crt", "absent.key"): "absent.key cannot be read",
        ("good.crt", "locked.key"): "locked.key is protected by a passphrase",
        ("good.crt", "other.key"): "other.key are not a usable pair",
    }.items():
        with pytest.raises(InputError, match=words):
            check(*pair)


def test_a_clinician_with_no_resource_type_is_refused_with_an_example(tmp_path):
    services = {"one": {"model": "model", "clinicians": ["123"]}}
    with pytest.raises(StudyError, match='such as "Practitioner/123"'):
        validated(Config, SETTINGS | {"services": services}, folder=tmp_path, source="service.toml")
