from dsv4_jax.cli import main

main()
