from fourge.cli import main

main()
