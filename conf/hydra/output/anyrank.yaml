# @package hydra
# In place of Hydra's folders, which go by the clock and by the jobs' numbers.
run:
  dir: ${hydra.runtime.output_dir}
sweep:
  dir: ""
  subdir: .
