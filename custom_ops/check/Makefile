# Builds nvidia.cu, which needs only nvcc: make -j -C custom_ops/check [ARCH=sm_90]
ARCH = native
OUT = ../../build/nvidia
NVCC = nvcc -std=c++17 -O3 -I.. -arch=$(ARCH)
HOST = check.cc ../cpu/kernels.cc ../cpu/buffers.cc ../cpu/thread_pool.cc
HEADERS = $(wildcard ../*/*.h)

$(OUT)/check: $(OUT)/nvidia.o $(OUT)/gpu.o $(HOST) $(HEADERS)
	$(NVCC) -DFD_ISA=portable -Xcompiler -ffp-contract=off,-Wno-psabi $(filter-out %.h,$^) -ldl -o $@

$(OUT)/nvidia.o: nvidia.cu $(HEADERS) | $(OUT)
	$(NVCC) -c $< -o $@

$(OUT)/gpu.o: ../gpu/kernels.cc $(HEADERS) | $(OUT)
	$(NVCC) -x cu --fmad=false --expt-relaxed-constexpr -lineinfo -DFD_ARCHS='"$(ARCH)"' -c $< -o $@

$(OUT):
	mkdir -p $@
