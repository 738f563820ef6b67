from trainlaunch.cli import main

main()
