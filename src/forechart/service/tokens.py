"""Authenticate callers. Each needs a signed JWT from an allow-listed client, for this very endpoint, used once."""

import time
from collections.abc import Sequence
from typing import Any

import jwt

from forechart.errors import InputError
from forechart.service.audit import AuditStore
from forechart.service.config import Client
from forechart.service.protocol import Refusal
from forechart.storage import read_json

_ALGORITHMS_BY_KEY_TYPE = {
    "EC": ["ES256", "ES384", "ES512"],
    "RSA": ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512"],
}
_REQUIRED_CLAIMS = ["iss", "aud", "exp", "iat", "jti"]
_CLOCK_SKEW_SECONDS = 10
_MAX_LIFETIME_SECONDS = 3600
_TOKEN_FAULTS: dict[type[Exception], str] = {
    jwt.InvalidAudienceError: "the token's audience is not base_url followed by the endpoint's path",
    jwt.ExpiredSignatureError: "the token has expired",
    jwt.ImmatureSignatureError: "the token is dated in the future, so one of the two clocks is wrong",
    jwt.InvalidSignatureError: "the token's signature does not match the client's key",
}


def _is_public_key(key: dict[str, Any]) -> bool:
    """Return whether a JWK is an EC or RSA key without its private part, `d`."""
    return key["kty"] in _ALGORITHMS_BY_KEY_TYPE and "d" not in key


def _read_public_keys(client: Client) -> dict[str, jwt.PyJWK]:
    """Read a client's JWK Set, and return its keys by their id."""
    try:
        keys = read_json(client.keys)["keys"]
        if keys and all(_is_public_key(key) for key in keys):
            return {key["kid"]: jwt.PyJWK(key) for key in keys}
    except (OSError, ValueError, LookupError, TypeError, jwt.PyJWTError):
        pass
    raise InputError(
        f"{client.keys} is not a set of trusted keys.",
        "Give a JWK Set of public EC or RSA keys, each with a kid.",
    )


class Authenticator:
    """Verifies bearer tokens against the public keys of the allow-listed clients."""

    def __init__(self, clients: Sequence[Client], audit: AuditStore) -> None:
        self._clients_and_keys = {client.issuer: (client, _read_public_keys(client)) for client in clients}
        self._audit = audit

    def authenticate(self, authorization: str, endpoint: str) -> Client:
        """Return the client that signed the bearer token in an Authorization header, or refuse with 401."""
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() != "bearer" or not token:
            raise Refusal(401, "no bearer token")
        try:
            client, key = self._claimed_signer(token)
            claims = jwt.decode(
                token,
                key.key,
                _ALGORITHMS_BY_KEY_TYPE[str(key.key_type)],
                audience=endpoint,
                issuer=client.issuer,
                leeway=_CLOCK_SKEW_SECONDS,
                options={"require": _REQUIRED_CLAIMS},
            )
            expires = float(claims["exp"])
        except (LookupError, TypeError):
            raise Refusal(401, "the token's issuer or key is not trusted") from None
        except (jwt.PyJWTError, ValueError, OverflowError, RecursionError) as error:
            fault = _TOKEN_FAULTS.get(type(error), f"the token is not valid ({type(error).__name__})")
            raise Refusal(401, fault) from None
        if expires > time.time() + _MAX_LIFETIME_SECONDS + _CLOCK_SKEW_SECONDS:
            raise Refusal(401, "the token lasts more than an hour")
        if client.tenant is not None and claims.get("tenant") != client.tenant:
            raise Refusal(401, "the token is not of the client's tenant")
        is_first_use = self._audit.record_token_use(client.issuer, claims["jti"], expires + _CLOCK_SKEW_SECONDS)
        if not is_first_use:
            raise Refusal(401, "the token has been used before")
        return client

    def _claimed_signer(self, token: str) -> tuple[Client, jwt.PyJWK]:
        """Look up the client and key that a token names, or raise LookupError. The signature is not yet verified."""
        header = jwt.get_unverified_header(token)
        issuer = jwt.decode(token, options={"verify_signature": False})["iss"]
        client, keys = self._clients_and_keys[issuer]
        key = keys[header["kid"]]
        if "jku" in header and header["jku"] not in client.key_urls:  # this URL is compared, and never fetched
            raise Refusal(401, "the token's jku is not allow-listed")
        return client, key
