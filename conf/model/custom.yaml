name: custom  # names runs
_target_: ???  # your nn.Module, such as models.Mine; add its arguments as +model.width=64
