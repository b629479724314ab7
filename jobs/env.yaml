# Submit from the top of the clone. Only these two folders are uploaded, so notes that lie beside them are not.
# The nodes need sdoh-ray's dependencies. Secrets belong in the nodes' environment: Ray stores and shows this file.
working_dir: jobs
py_modules: [sdoh_ray]
