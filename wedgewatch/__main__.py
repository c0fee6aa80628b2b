from wedgewatch.cli.main import main

main()
