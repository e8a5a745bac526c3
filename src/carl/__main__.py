from carl.cli.entry import main

main()
