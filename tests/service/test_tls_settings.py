import pytest

from forechart.errors import StudyError
from forechart.service.config import Config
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
