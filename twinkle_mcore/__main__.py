from twinkle_mcore.cli import main

main()
