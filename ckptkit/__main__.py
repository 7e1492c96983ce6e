from ckptkit.cli import main

main(prog_name="ckptkit")
