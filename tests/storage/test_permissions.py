"""A replaced output keeps its owner, group, mode and access control list."""

import os
import stat
import struct

import filelock
import numpy as np
import pytest

from chunkpca import PCA

pytestmark = pytest.mark.skipif(os.name != "posix", reason="requires POSIX permissions")


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def write_output(values, path):
    pca = PCA(2).fit(values)
    pca.save(path) if path.suffix == ".npz" else pca.transform(values, out=path, overwrite=True)


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o440], ids=oct)
@pytest.mark.parametrize("name", ["scores.npy", "model.npz"])
def test_symlink_target_keeps_mode(B, tmp_path, name, mode):
    write_output(B, path := tmp_path / name)
    path.chmod(mode)
    previous_content = path.read_bytes()
    (link := path.with_stem("link")).symlink_to(path)
    write_output(B[:10], link)
    assert link.is_symlink()
    assert path.read_bytes() != previous_content
    assert get_mode(path) == mode


def test_directory_members_keep_modes(B, tmp_path):
    write_output(B, path := tmp_path / "scores.zarr")
    for member in path.rglob("*"):
        member.chmod(0o700 if member.is_dir() else 0o600)
    path.chmod(0o750)
    write_output(B, path)
    assert get_mode(path) == 0o750
    actual = {(member.is_dir(), get_mode(member)) for member in path.rglob("*")}
    assert actual == {(True, 0o700), (False, 0o600)}


@pytest.mark.parametrize("name", ["scores.npy", "scores.zarr"])
def test_staged_replacement_of_private_file_is_private(B, tmp_path, name):
    (path := tmp_path / name).touch(0o600)
    staging_modes = set()

    def generate_blocks():
        for block in np.split(B, 20):
            staging_modes.update(map(get_mode, tmp_path.glob(".*")))
            yield block

    PCA(2, n_jobs=1).fit(B).transform(generate_blocks(), out=path, overwrite=True)
    assert staging_modes == {0o700}
    assert get_mode(path) == (0o700 if path.is_dir() else 0o600)


@pytest.mark.parametrize("is_member", [True, False])
def test_group_is_preserved_or_loses_access(B, tmp_path, monkeypatch, is_member):
    def reject_chown(*arguments):
        raise PermissionError

    write_output(B, path := tmp_path / "scores.npy")
    default_group = path.stat().st_gid
    groups = {1, 2} if os.geteuid() == 0 else set(os.getgroups())
    if (group := max(groups - {default_group}, default=None)) is None:
        pytest.skip("requires a second group")
    os.chown(path, -1, group)
    path.chmod(0o640)
    if not is_member:
        monkeypatch.setattr(os, "chown", reject_chown)
    write_output(B, path)
    expected = (group, 0o640) if is_member else (default_group, 0o600)
    assert (path.stat().st_gid, get_mode(path)) == expected


def test_access_control_list_is_preserved(B, tmp_path):
    write_output(B, path := tmp_path / "scores.npy")
    # Tag, permissions and ID for: user::rw-, user:1234:r--, group::---, mask::r--, other::---
    entries = [(1, 6, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path, "system.posix_acl_access", acl)
    except (AttributeError, OSError):
        pytest.skip("requires POSIX ACLs")
    write_output(B, path)
    assert os.getxattr(path, "system.posix_acl_access") == acl


def test_unwritable_directory_is_rejected_before_fit(B, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, _mode: path != tmp_path)  # Root ignores modes.
    pca = PCA(2)
    with pytest.raises(PermissionError, match="is not writable"):
        pca.fit_transform(B, out=tmp_path / "scores.npy")
    assert not hasattr(pca, "components_")


def test_lock_is_retried_until_other_user_sets_its_mode(B, tmp_path, monkeypatch):
    def deny_once(_lock):
        monkeypatch.undo()
        raise PermissionError

    monkeypatch.setattr(filelock.FileLock, "acquire", deny_once)
    write_output(B, path := tmp_path / "model.npz")
    assert list(tmp_path.iterdir()) == [path]
