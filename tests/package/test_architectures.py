"""The architectures that a build chooses, on machines that a stand-in nvidia-smi describes."""

import subprocess
from pathlib import Path

import cmake
import pytest

SCRIPT = Path(__file__).parents[2] / "csrc" / "gpu" / "architectures.cmake"
MISMATCH = "Failed to initialize NVML: Driver/library version mismatch\nNVML library version: 9.0"


@pytest.fixture
def chosen(tmp_path):
    def configure(cards, state="editable", nvcc="13.2.86", processor="x86_64"):
        if cards is not None:
            (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{cards}'\n")
            tool.chmod(0o755)
        given = {"SKBUILD_STATE": state, "nvcc_version": nvcc, "CMAKE_SYSTEM_PROCESSOR": processor}
        options = [f"-D{name}={value}" for name, value in given.items()]
        (tmp_path / "run.cmake").write_text(f"cmake_policy(VERSION 3.28)\ninclude({SCRIPT})")
        command = [Path(cmake.CMAKE_BIN_DIR, "cmake"), *options, "-P", tmp_path / "run.cmake"]
        said = subprocess.check_output(command, env={"PATH": tmp_path}, text=True)
        return said.splitlines()[0].split()[-1] + " without Hopper's" * ("left out" in said)

    return configure


@pytest.mark.parametrize(
    ("cards", "expected"),
    [
        ("9.0\n9.0", "90"),
        ("8.6", "80 without Hopper's"),
        ("8.9", "89 without Hopper's"),
        ("10.3", "100 without Hopper's"),
        ("12.1\n9.0\n8.0", "80;90-real;120-real"),
        ("9.0\n7.5", "90"),
    ],
)
def test_an_editable_install_builds_for_the_machines_cards_and_ptx(chosen, cards, expected):
    assert chosen(cards) == expected


@pytest.mark.parametrize("cards", [None, "", "No devices were found", MISMATCH, "7.5", "14.0"])
def test_with_no_card_that_it_knows_it_builds_for_each_generation(chosen, cards):
    assert chosen(cards) == "80;90-real;100-real;120-real"


def test_a_wheel_has_every_architecture_whatever_card_is_there(chosen):
    assert chosen("9.0", state="wheel") == "80;89-real;90-real;100-real;120-real"


def test_arm_adds_jetsons_architectures(chosen):
    expected = "80;87-real;90-real;100-real;110-real;120-real"
    assert chosen(None, processor="aarch64") == expected
    assert chosen("8.7", processor="aarch64") == "87 without Hopper's"


def test_cuda_12_builds_nothing_for_blackwell(chosen):
    assert chosen("10.0", nvcc="12.9.86") == "80;90-real"
