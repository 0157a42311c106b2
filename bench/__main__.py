from bench.cli.main import main, skip_interpreter_finalization

if __name__ == "__main__":
    with skip_interpreter_finalization():
        main()
