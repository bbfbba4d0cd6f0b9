from retroprop.cli.main import main

main()
