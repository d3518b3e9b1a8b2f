from mobula.cli import main

main()
