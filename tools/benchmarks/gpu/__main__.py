from benchmarks.gpu.runner import main

if __name__ == "__main__":
    main()
