from gpt2rt.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
