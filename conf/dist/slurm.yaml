name: slurm  # join the step, start one in the allocation, or submit; the keys below are for submitting
gpus: null  # GPUs per node; null: one per process, if the partition has any
cpus: null  # CPUs per process; null: trainer.threads or 4, and one per loader worker, as far as the node has them
memory: null  # memory per node, such as 32G
partition: null  # null: the cluster's default
account: null  # the account to charge
time: 60  # the limit, in minutes or as "H:MM:SS" or "D-HH"
setup: []  # shell lines to run first, such as "module load cuda"
sbatch: null  # further options, such as {qos: high, constraint: a100}
wait: true  # follow the job until it ends
dry_run: false  # print the batch script, and submit nothing
