# `build` runs this in the output folder, and sets SOURCES and LIBTORCH.

FLAGS := -std=c++20 -Wall -Wextra -Werror -isystem $(LIBTORCH)/include -isystem $(LIBTORCH)/include/torch/csrc/api/include
LIBRARIES := -L$(LIBTORCH)/lib -ltorch_cpu -lc10
OPERATORS := $(LIBTORCH)/../torchgen/packaged/ATen/native/native_functions.yaml

.DELETE_ON_ERROR:

all: libtorch_cuda.so proofs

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

proofs: proofs.o libtorch_cuda.so
	$(CXX) $< -o $@ -L. -ltorch_cuda $(LIBRARIES)

proofs.o: $(SOURCES)/proofs.cpp
	$(CXX) $(FLAGS) -c $< -o $@
