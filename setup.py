import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
VERSION = re.findall(r'__version__ = "(.+)"', (ROOT / "neuralkg_sf/__init__.py").read_text("utf-8"))

# Where DGL 1.1.3 has wheels. NeuralKG is of no use without it.
HAS_DGL = (
    'python_version < "3.12" and (sys_platform == "darwin" or sys_platform == "linux" '
    'and (platform_machine == "x86_64" or platform_machine == "aarch64"))'
)
# The wheel holds config/ under this name, where neuralkg_sf.config.sources looks for it.
SHIPPED_CONFIG = "neuralkg_sf.shipped_config"

setup(
    name="neuralkg-sf",
    version=VERSION[0],
    description="Knowledge-graph link prediction with self-filtered R-GCN, CompGCN and NBFNet",
    long_description=(ROOT / "README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    packages=[*find_packages(include=["neuralkg_sf*"]), SHIPPED_CONFIG],
    package_dir={"neuralkg_sf": "neuralkg_sf", SHIPPED_CONFIG: "config"},
    package_data={
        "neuralkg_sf": [
            "py.typed",
            "data/published.sha256",
            "experiments/reports/page.html",
            "pretrained/*",
            "server/static/*",
        ],
        SHIPPED_CONFIG: ["**/*.yaml"],
    },
    python_requires=">=3.11",
    install_requires=[
        # 2.16 has no torch.jit.script, which torch-geometric 2.8 calls on import.
        "torch>=2.6,<2.16",
        "pytorch-lightning>=2.4,<3",
        "numpy>=1.26",
        "numba>=0.63",
        "pydantic>=2.7,<3",
        "PyYAML>=6",
        "pooch>=1.8",
        "platformdirs>=4",
        "safetensors>=0.4",
        "rich>=14.1",
        "filelock>=3.13",
        "pandas>=2.2",
        "pyarrow>=15",
        "pyoxigraph>=0.4",
        "openpyxl>=3.1",
        "optuna>=4",
        "torch-geometric>=2.6",
        "scipy>=1.11",
        "scikit-learn>=1.6",
        "matplotlib>=3.8",
        "tabulate>=0.9",
        "jinja2>=3.1",
        "wandb>=0.19",
        "fastapi>=0.171",
        "starlette>=1.6",  # The first with a limit on the request body.
        "uvicorn[standard]>=0.59",
        f"neuralkg==1.0.17; {HAS_DGL}",
        f"dgl==1.1.3; {HAS_DGL}",
    ],
    extras_require={
        "benchmark": ["pykeen"],
        "dev": [
            "networkx",
            "pytest>=9",
            "griffe",
            "hypothesis",
            "beautifulsoup4>=4.13",
            "import-linter>=2.18",
            "markdown-it-py",
            "ruff>=0.17,<0.18",
            "mypy>=2.5,<3",
            "types-PyYAML",
            "types-openpyxl",
            "pandas-stubs",
            "psutil",
            "httpx",
            "playwright",
            "scipy-stubs",
            'triton; sys_platform == "linux"',
        ],
    },
    entry_points={"console_scripts": ["neuralkg-sf = neuralkg_sf.cli:main"]},
)
