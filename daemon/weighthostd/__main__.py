from weighthostd.command import main

main(prog_name="weighthostd")
