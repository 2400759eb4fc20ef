"""Finds the packages in their four folders. Everything else about the build is in pyproject.toml."""

from setuptools import find_namespace_packages, setup

folders = {"opreg_configs": "configs"}
for root, pattern in ((".", ["opreg", "opreg.*"]), ("backends", ["opreg_*"]), ("reference", ["opreg_*"])):
    for name in find_namespace_packages(root, include=pattern, exclude=["*__pycache__"]):
        folders[name] = f"{root}/{name.replace('.', '/')}".removeprefix("./")

setup(packages=list(folders), package_dir={name: path for name, path in folders.items() if "." not in name})
