from .main import app

app(prog_name="nvrtc-kernels")
