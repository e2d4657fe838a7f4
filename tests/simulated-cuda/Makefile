# `build` runs this in the output folder, and sets SOURCES and LIBTORCH.

FLAGS := -std=c++20 -Wall -Wextra -Werror -isystem $(LIBTORCH)/include -isystem $(LIBTORCH)/include/torch/csrc/api/include
LIBRARIES := -L$(LIBTORCH)/lib -ltorch_cpu -lc10
OPERATORS := $(LIBTORCH)/../torchgen/packaged/ATen/native/native_functions.yaml
NCCL := $(LIBTORCH)/../nvidia/nccl/include

.DELETE_ON_ERROR:

all: libtorch_cuda.so libnccl.so.2 proofs

libtorch_cuda.so: simulator.o
	$(CXX) -shared $< -o $@ -Wl,-soname,$@ -Wl,--no-undefined $(LIBRARIES)

# Compiled as one unit, so that libtorch's headers are read once.
simulator.o: $(wildcard $(SOURCES)/src/*) device_checked.inc
	printf '#include "%s"\n' $(notdir $(filter %.cpp,$^)) >simulator.cpp
	$(CXX) $(FLAGS) -O1 -fPIC -I$(SOURCES)/src -I. -c simulator.cpp -o $@

# The operators whose CUDA kernels refuse even a 0-dim host tensor: all that do not opt out.
device_checked.inc: $(OPERATORS)
	awk '/^- func:/ { if (name) print name; name = $$3; sub(/\(.*/, "", name); name = "\"" name "\"," } \
	     /^  device_check: NoCheck/ { name = "" } \
	     END { if (name) print name }' $< >$@

$(OPERATORS):
	$(error the simulator needs the libtorch of a PyTorch wheel, which has $@)

libnccl.so.2: nccl.o libtorch_cuda.so
	$(CXX) -shared $< -o $@ -Wl,-soname,$@ -Wl,--no-undefined -pthread -L. -ltorch_cuda $(LIBRARIES) -lrt

nccl.o: $(wildcard $(SOURCES)/nccl/* $(SOURCES)/src/*.h) $(NCCL)/nccl.h cuda_runtime.h
	printf '#include "%s"\n' $(notdir $(filter %.cpp,$^)) >nccl.cpp
	$(CXX) $(FLAGS) -O2 -fPIC -I$(SOURCES)/nccl -I$(SOURCES)/src -isystem $(NCCL) -I. -c nccl.cpp -o $@

# What nccl.h needs of CUDA's headers, which the wheels have only in part.
cuda_runtime.h:
	touch cuda_fp16.h
	printf '%s\n' '#include <stddef.h>' 'typedef struct CUstream_st *cudaStream_t;' \
	    'typedef struct CUevent_st *cudaEvent_t;' >$@

proofs: proofs.o nccl_proofs.o libtorch_cuda.so libnccl.so.2
	$(CXX) $(filter %.o,$^) -o $@ -pthread -L. -l:libnccl.so.2 -ltorch_cuda $(LIBRARIES)

proofs.o nccl_proofs.o: %.o: $(SOURCES)/%.cpp $(SOURCES)/proofs.h cuda_runtime.h
	$(CXX) $(FLAGS) -isystem $(NCCL) -I. -c $< -o $@
