from lightning_memviz.cli import main

raise SystemExit(main())
