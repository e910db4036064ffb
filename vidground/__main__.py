from vidground.cli import main

main()
