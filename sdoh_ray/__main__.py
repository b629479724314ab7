from sdoh_ray.cli.main import main

main()
