from optap.cli import main

main()
