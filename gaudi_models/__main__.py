from gaudi_models.cli.main import main

raise SystemExit(main())
