from nblaunch.cli import main

main()
