from gpucg.cli import main

raise SystemExit(main())
