# Part of the scripts that run examples: the simulator's EFA and GPU.

# on_simulated_p5 BUILT_FOLDER COMMAND...
on_simulated_p5() (
    simulator=$(realpath "$1/libefa_sim.so")
    EFA_SIM_DIR=$(mktemp -d)
    trap 'rm -rf "$EFA_SIM_DIR"' EXIT
    ln -s "$simulator" "$EFA_SIM_DIR/libefa-fi.so"
    ln -s "$simulator" "$EFA_SIM_DIR/libcuda.so.1"
    export EFA_SIM_DIR EFA_SIM_PROFILE=p5 FI_PROVIDER=efa FI_PROVIDER_PATH=@$EFA_SIM_DIR
    export LD_LIBRARY_PATH=$EFA_SIM_DIR${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    export HWLOC_XMLFILE=$PWD/runtime/tests/topologies/p5.48xl-topo.xml MULTIRAIL_SYSFS=$EFA_SIM_DIR/sys-0
    export OFI_NCCL_PLATFORM=Default
    "${@:2}"
)

# on_simulated_gpu BUILT_FOLDER COMMAND...
# Runs it there once for each way in which GPU memory registers.
on_simulated_gpu() (
    for access in dmabuf peermem; do
        echo "             on the simulated GPU, with $access"
        EFA_SIM_GPU=$access on_simulated_p5 "$1" timeout --verbose 120 "${@:2}" </dev/null || exit
    done
)
