import pytest

from bridge import ConfigError
from bridge.config import load


@pytest.fixture
def loaded(tmp_path):
    def read(text, **options):
        (tmp_path / "bridge.toml").write_text(text)
        return load(tmp_path / "bridge.toml", **options)

    return read


@pytest.fixture
def faults(loaded):
    def refuse(text, **options):
        with pytest.raises(ConfigError) as refusal:
            loaded(text, **options)
        return list(refusal.value.faults)

    return refuse
