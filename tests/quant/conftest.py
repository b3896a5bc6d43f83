import json

import pytest


@pytest.fixture
def quant_config(tmp_path):
    """Writes a config whose measurements go to the test's own folder."""

    def write(mode="QUANTIZE", **settings):
        path = tmp_path / f"maxabs_{'measure' if mode == 'MEASURE' else 'quant'}.json"
        path.write_text(json.dumps({"mode": mode, "dump_stats_path": str(tmp_path / "hqt" / "measure")} | settings))
        return path

    return write
