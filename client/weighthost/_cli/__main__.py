from weighthost._cli.main import main

main(prog_name="weightctl")
