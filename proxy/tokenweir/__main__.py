from tokenweir.cli import main

main()
