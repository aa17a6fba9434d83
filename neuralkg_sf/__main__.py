from neuralkg_sf.cli import main

raise SystemExit(main())
