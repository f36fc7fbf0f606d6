LEFT_OUT = {
    "only a container or a base class": "Points PreparedModule",
    "one call into a library": "load_mesh load_points load_sdf save_mesh save_sdf plot_field plot_mesh",
}
