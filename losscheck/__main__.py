from losscheck.cli.main import main

main()
