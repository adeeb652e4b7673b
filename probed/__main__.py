from probed.cli import main

main()
