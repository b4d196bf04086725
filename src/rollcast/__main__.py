from rollcast.cli.app import main

main()
