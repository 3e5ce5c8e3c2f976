import pynvml
import pytest
from fake_devices import GIB, FakeGpu, make_gaudi_card, make_mig_instance

from harness.devices.inventory import collect_facts, detect_machine
from harness.devices.machine import Device, build_visibility_env
from harness.errors import DeviceError, InputError

NO_GAUDI_OUTPUT = "habanalabs driver is not loaded or no AIPs available, aborting..."
PCI_DEVICE_PATH = "sys/bus/pci/devices/0000:01:00.0"


def detect_device_ids(declarations=()):
    return [device.id for device in detect_machine(declarations).devices]


def test_gpus_are_identified_by_uuid(drivers):
    drivers.gpus = [FakeGpu("GPU-aa"), FakeGpu("GPU-bb")]
    machine = detect_machine([])
    assert machine.devices[1] == Device("cuda", "GPU-bb", "NVIDIA H100 80GB HBM3", 80 * GIB, 9.0, 1)
    assert (machine.accelerator, machine.driver) == ("cuda", "570.86")
    assert drivers.session_count == 0


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        ("2,0", ["GPU-cc", "GPU-aa"]),
        (" 1, 2,", ["GPU-ab", "GPU-cc"]),
        ("GPU-ab", ["GPU-ab"]),
        ("GPU-c,0", ["GPU-cc", "GPU-aa"]),
        ("0,GPU-aa", ["GPU-aa"]),
        ("0,-1,1", ["GPU-aa"]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
    ],
)
def test_cuda_visible_devices_selects_and_orders_gpus(drivers, monkeypatch, visible, expected):
    drivers.gpus = [FakeGpu("GPU-aa"), FakeGpu("GPU-ab"), FakeGpu("GPU-cc")]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert detect_device_ids() == expected


@pytest.mark.parametrize("visible", ["2", "0,5", "GPU-a", "GPU-zz", "first"])
def test_an_unknown_visible_device_is_an_error(drivers, monkeypatch, visible):
    drivers.gpus = [FakeGpu("GPU-aa"), FakeGpu("GPU-ab")]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(DeviceError, match=r"CUDA_VISIBLE_DEVICES names .* choose from 0, 1"):
        detect_machine([])


def test_a_gpu_in_mig_mode_is_listed_as_its_instances(drivers, monkeypatch):
    drivers.gpus = [
        FakeGpu("GPU-aa", instances=[make_mig_instance("MIG-11"), make_mig_instance("MIG-22")])
    ]
    assert detect_device_ids() == ["MIG-11", "MIG-22"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-22")
    assert [(device.id, device.memory_bytes) for device in detect_machine([]).devices] == [
        ("MIG-22", 10 * GIB)
    ]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert detect_device_ids() == ["MIG-11"]


def test_visibility_env_uses_pci_indices_unless_mig_is_enabled(drivers, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-cc,1")
    drivers.gpus = [FakeGpu("GPU-aa"), FakeGpu("GPU-bb"), FakeGpu("GPU-cc")]
    assert build_visibility_env(detect_machine([]).devices) == {
        "CUDA_VISIBLE_DEVICES": "2,1",
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    }
    drivers.gpus[0].instances = [make_mig_instance("MIG-11")]
    assert (
        build_visibility_env(detect_machine([]).devices)["CUDA_VISIBLE_DEVICES"] == "GPU-cc,GPU-bb"
    )


def test_mig_mode_without_an_instance_is_an_error(drivers):
    drivers.gpus = [FakeGpu("GPU-aa", instances=[])]
    with pytest.raises(DeviceError, match="MIG"):
        detect_machine([])


def test_indices_skip_gpus_that_a_cgroup_denies(drivers, monkeypatch):
    drivers.gpus = [FakeGpu("GPU-aa", error=pynvml.NVML_ERROR_NO_PERMISSION), FakeGpu("GPU-bb")]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert detect_device_ids() == ["GPU-bb"]


@pytest.mark.parametrize(
    ("has_cgroup", "env", "expected_id", "expected_index"),
    [
        (False, {"SLURM_JOB_GPUS": "2", "CUDA_VISIBLE_DEVICES": "2"}, "GPU-cc", "2"),
        (True, {"SLURM_JOB_GPUS": "2", "CUDA_VISIBLE_DEVICES": "0"}, "GPU-cc", "0"),
        # With Flags=no_gpu_env in gres.conf, Slurm does not set CUDA_VISIBLE_DEVICES.
        (False, {"SLURM_JOB_GPUS": "2"}, "GPU-cc", "2"),
        (True, {"SLURM_JOB_GPUS": "2"}, "GPU-cc", "0"),
        (False, {"SLURM_JOB_GPUS": "1,2", "SLURM_STEP_GPUS": "1"}, "GPU-bb", "1"),
    ],
)
def test_a_slurm_job_uses_only_its_allocated_gpu(
    drivers, monkeypatch, has_cgroup, env, expected_id, expected_index
):
    error = pynvml.NVML_ERROR_NO_PERMISSION if has_cgroup else None
    drivers.gpus = [
        FakeGpu("GPU-aa", error=error),
        FakeGpu("GPU-bb", error=error),
        FakeGpu("GPU-cc"),
    ]
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert detect_device_ids() == [expected_id]
    assert (
        build_visibility_env(detect_machine([]).devices)["CUDA_VISIBLE_DEVICES"] == expected_index
    )


def test_a_slurm_gpu_index_out_of_range_is_an_error(drivers, monkeypatch):
    drivers.gpus = [FakeGpu("GPU-aa"), FakeGpu("GPU-bb")]
    monkeypatch.setenv("SLURM_JOB_GPUS", "5")
    with pytest.raises(DeviceError, match="SLURM_JOB_GPUS=5 is out of range"):
        detect_machine([])


def test_a_gpu_with_unified_memory_has_no_size(drivers):
    drivers.gpus = [FakeGpu("GPU-aa", total=None)]
    assert detect_machine([]).devices[0].memory_bytes is None


@pytest.mark.parametrize(
    "error", [pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED]
)
class TestWithoutADriver:
    @pytest.fixture(autouse=True)
    def _no_driver(self, drivers, error):
        drivers.init_error = error

    def test_a_machine_without_a_gpu_is_a_cpu_machine(self, monkeypatch):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
        assert detect_machine([]).accelerator is None

    def test_an_nvidia_device_file_is_an_error(self, drivers):
        drivers.write_file("dev/nvidia0")
        with pytest.raises(DeviceError, match="NVIDIA driver"):
            detect_machine([])

    def test_a_pci_device_is_an_error_unless_a_host_driver_is_bound(self, drivers):
        drivers.write_file(f"{PCI_DEVICE_PATH}/vendor", "0x10de\n")
        drivers.write_file(f"{PCI_DEVICE_PATH}/class", "0x030200\n")
        with pytest.raises(DeviceError, match="NVIDIA driver"):
            detect_machine([])
        drivers.write_file(f"{PCI_DEVICE_PATH}/driver")
        assert detect_device_ids() == []


def test_a_failing_driver_is_an_error_unless_the_gpus_are_hidden(drivers, monkeypatch):
    drivers.init_error = pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH
    with pytest.raises(DeviceError, match="version mismatch"):
        detect_machine([])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert detect_device_ids() == []


def test_a_lost_gpu_is_an_error(drivers):
    drivers.gpus = [FakeGpu("GPU-aa"), FakeGpu("GPU-bb", error=pynvml.NVML_ERROR_GPU_IS_LOST)]
    with pytest.raises(DeviceError, match="GPU is lost"):
        detect_machine([])


def test_gaudi_cards_are_identified_by_module_id(drivers, monkeypatch):
    drivers.install_hl_smi(make_gaudi_card(0, 6), make_gaudi_card(1, 2))
    machine = detect_machine([])
    assert machine.devices == tuple(Device("hpu", index, "HL-225", 96 * GIB) for index in "26")
    assert machine.driver == "1.21.0-ca59b5a"
    assert collect_facts(machine)["accelerator"] == "hpu"
    monkeypatch.setenv("HABANA_VISIBLE_MODULES", "6")
    assert detect_device_ids() == ["6"]


def test_a_gaudi_card_without_a_module_id_is_identified_by_index(drivers):
    drivers.install_hl_smi(make_gaudi_card(0, "N/A"), make_gaudi_card(1, "N/A"))
    assert detect_device_ids() == ["0", "1"]


def test_hl_smi_without_a_card_is_an_error_only_where_one_is_expected(drivers):
    drivers.install_hl_smi(output=NO_GAUDI_OUTPUT, exit_status=1)
    assert detect_device_ids() == []
    drivers.write_file("dev/accel/accel0")
    with pytest.raises(DeviceError, match="driver is not loaded"):
        detect_machine([])


@pytest.mark.parametrize(
    ("output", "exit_status"), [("", 3), ("Segmentation fault", 139), ("a, b", 0)]
)
def test_a_failing_hl_smi_is_an_error(drivers, output, exit_status):
    drivers.install_hl_smi(output=output, exit_status=exit_status)
    with pytest.raises(DeviceError, match=output or "exit status 3"):
        detect_machine([])


@pytest.mark.parametrize(
    ("line", "count", "device"),
    [
        ("8 x NVIDIA H100 80GB HBM3, 80 GiB", 8, ("cuda", "0", "NVIDIA H100 80GB HBM3", 80 * GIB)),
        ("2xL40S,45.5GB, sm89", 2, ("cuda", "0", "L40S", int(45.5 * GIB), 8.9)),
        ("Gaudi 3", 1, ("hpu", "0", "Gaudi 3")),
        ("4 x HL-225, 98304 MiB", 4, ("hpu", "0", "HL-225", 96 * GIB)),
    ],
)
def test_declared_devices_replace_detection(drivers, line, count, device):
    drivers.init_error = pynvml.NVML_ERROR_UNKNOWN
    assert detect_machine([line]).devices[0] == Device(*device)
    assert detect_device_ids([line]) == [str(index) for index in range(count)]


def test_declared_devices_can_be_hidden_too(drivers, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    assert [device.name for device in detect_machine(["2 x H100", "A10"]).devices] == ["A10"]


@pytest.mark.parametrize(
    "lines", [["0 x H100"], ["999999 x H100"], ["8 x"], ["8"], ["H100, lots"], ["H100", "Gaudi2"]]
)
def test_an_invalid_declaration_is_rejected(drivers, lines):
    with pytest.raises(InputError, match="recipebench_devices"):
        detect_machine(lines)


def test_cgroup_limits_cap_cpu_count_and_memory(drivers):
    drivers.write_file("sys/fs/cgroup/cpu.max", "50000 100000\n")
    drivers.write_file("sys/fs/cgroup/memory.max", f"{GIB}\n")
    drivers.write_file("proc/cpuinfo", "processor\t: 0\nmodel name\t: Some CPU @ 3GHz\n")
    machine = detect_machine([])
    assert (machine.cpu, machine.cpu_count, machine.memory_bytes) == ("Some CPU @ 3GHz", 1, GIB)


def test_facts_describe_the_visible_gpus_or_their_absence(drivers):
    names = ("accelerator", "gpu", "gpu_memory", "system_gpu_count", "supports_fp8")
    assert [collect_facts(detect_machine([]))[name] for name in names] == ["cpu", "", 0, 0, False]
    drivers.gpus = [FakeGpu("GPU-aa"), FakeGpu("GPU-bb")]
    facts = collect_facts(detect_machine([]))
    assert [facts[name] for name in names] == ["cuda", "H100 80GB HBM3", 81920, 2, True]
