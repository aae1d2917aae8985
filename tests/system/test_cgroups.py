import pytest

from loopwright.system.cgroups import cpu_quotas

V2 = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = "35 25 0:30 {} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000"}


CASES = {
    "own group": ("0::/a.slice/b.service", V2, {"a.slice/b.service/cpu.max": "150000 100000"}, 1.5),
    "a tighter parent": (
        "0::/a/b/c",
        V2,
        {"a/cpu.max": "100000 50000", "a/b/cpu.max": "max 100000", "a/b/c/cpu.max": "8000 1000"},
        2,
    ),
    "a sibling's quota": ("0::/a/b", V2, {"a/c/cpu.max": "100000 100000"}, None),
    "a colon in the name": ("0::/a:b c", V2, {"a:b c/cpu.max": "300000 100000"}, 3),
    "a container's root": ("0::/", V2, {"cpu.max": "50000 100000"}, 0.5),
    "no list of mounts": ("0::/a", "", {"a/cpu.max": "200000 100000"}, 2),
    "version 1": (
        "5:cpuset:/other\n3:cpu,cpuacct:/a/b\n0::/",
        V1.format("/"),
        v1("cpu,cpuacct/a", "400000")
        | v1("cpu,cpuacct/a/b", "-1")
        | v1("cpu,cpuacct/other", "100000"),
        4,
    ),
    "version 1, mounted from the container's group": (
        "3:cpu,cpuacct:/docker/x y/job",
        V1.format(r"/docker/x\040y"),
        v1("cpu,cpuacct", "400000") | v1("cpu,cpuacct/job", "200000"),
        2,
    ),
    "nonsense": ("?\n0::/a", "?", {"a/cpu.max": "1 0", "cpu.max": ""}, None),
}


@pytest.mark.parametrize("case", CASES)
def test_the_tightest_quota_is_found(case, tmp_path):
    groups, mounts, files, cores = CASES[case]
    (tmp_path / "cgroup").write_text(groups + "\n")
    (tmp_path / "mountinfo").write_text(mounts + "\n")
    for name, text in files.items():
        (path := tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert min(cpu_quotas(tmp_path / "root", tmp_path), default=None) == cores
