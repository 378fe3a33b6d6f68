from pathlib import Path

from setuptools import find_packages, setup

PACKAGES = ["data_processing", "evaluation", "losses", "models", "support", "tools", "training"]

setup(
    name="polytag",
    version="0.1.0",
    description="A large-scale multi-label image trainer for TensorFlow",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.10",
    py_modules=["flags", "polytag", "train"],
    packages=find_packages(include=[*PACKAGES, *(f"{name}.*" for name in PACKAGES)]),
    package_data={"evaluation": ["*.html", "*.css", "*.js"]},
    install_requires=[
        "absl-py>=1.4",
        "defusedxml>=0.7",
        "filelock>=3.12",
        "google-crc32c>=1.5",
        "huggingface_hub>=0.23",
        "ijson>=3.2",
        "importlib_resources",  # TFDS imports it without declaring it.
        "Jinja2>=3.1",
        "matplotlib>=3.7",
        "numpy>=1.24",
        "Pillow>=10.3",
        "protobuf>=4.22",
        "safetensors>=0.4",
        "tensorboard>=2.15",
        "tensorflow>=2.15.1",
        "tensorflow-datasets>=4.9",
        "tqdm>=4.66",
        "urllib3>=2.2",
    ],
    extras_require={
        "estimator": ["tensorflow==2.15.1", "tensorflow-metadata<1.17"],
        "gpu": ["tensorflow[and-cuda]"],
        "demo": ["scikit-learn"],
        "dev": [
            "build",
            "hypothesis",
            "mypy",
            "pytest",
            "pytest-xdist",
            "ruff",
            "scikit-learn",
            "selenium",
        ],
    },
    entry_points={"console_scripts": ["polytag = polytag:main"]},
)
