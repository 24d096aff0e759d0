from backsweep.cli import main

raise SystemExit(main())
