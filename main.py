"""python main.py --load_config --config_path config/WN18RR/NBFNet.yaml"""

from neuralkg_sf.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
