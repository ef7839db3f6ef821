import os

import pytest

import tnpde as tn


@pytest.mark.parametrize("name", ["u.vtu", "u.NPZ", "u.h5", "u.tnpde.csv"])
def test_the_suffix_of_another_format_is_refused(name, tmp_path):
    with pytest.raises(ValueError, match="another format"):
        tn.save(1, tmp_path / name)
    with pytest.raises(ValueError, match="another format"):
        tn.Checkpoint(tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "name", ["u", "u.safetensors", "tol-0.001", "u.pt", "u" * 250], ids=lambda name: name[:20]
)
def test_any_other_name_serves(name, tmp_path):
    tn.save(1, tmp_path / name)
    assert tn.load(tmp_path / name) == 1


@pytest.mark.skipif(os.name == "nt", reason="Windows has no modes")
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_overwriting_keeps_the_mode(mode, tmp_path):
    tn.save(1, path := tmp_path / "u")
    path.chmod(mode)
    tn.save(2, path)
    assert (tn.load(path), path.stat().st_mode & 0o777) == (2, mode)
