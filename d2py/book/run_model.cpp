// Runs a saved model: run_model ./model.so output input.bin float32 1x3x640x640
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <sstream>

namespace ffi = tvm::ffi;
using ffi::Tensor;

struct Aligned {
  void AllocData(DLTensor* t) { t->data = operator new(ffi::GetDataSize(*t), alignment); }
  void FreeData(DLTensor* t) { operator delete(t->data, alignment); }
  static constexpr std::align_val_t alignment{64};
};

Tensor read_tensor(const std::string& path, const char* dtype, const char* sizes) {
  std::vector<int64_t> shape;
  std::istringstream text(sizes);
  for (std::string size; std::getline(text, size, 'x');) shape.push_back(std::stoll(size));
  DLDataType type = ffi::StringToDLDataType(dtype);
  Tensor tensor = Tensor::FromNDAlloc(Aligned(), ffi::Shape(shape), type, {kDLCPU, 0});
  std::ifstream file(path, std::ios::binary);
  file.read(static_cast<char*>(tensor.data_ptr()), ffi::GetDataSize(tensor));
  if (!file || file.peek() != EOF) throw std::runtime_error(path + " is not " + sizes);
  return tensor;
}

void write_tensor(const std::string& path, const Tensor& tensor) {
  std::ofstream file(path, std::ios::binary);
  file.write(static_cast<const char*>(tensor.data_ptr()), ffi::GetDataSize(tensor));
  if (!file.flush()) throw std::runtime_error("cannot write " + path);
}

// YOLO's output has a column for each box: centre, width and height, then each class's score.
void print_best_box(const Tensor& output) {
  const float* data = static_cast<const float*>(output.data_ptr());
  int64_t rows = output.size(1), boxes = output.size(2);
  int64_t best = std::max_element(data + 4 * boxes, data + rows * boxes) - data;
  const float* box = data + best % boxes;
  std::printf("class %d, score %.4f, centre (%.1f, %.1f), size %.1f x %.1f\n",
              int(best / boxes - 4), data[best], box[0], box[boxes], box[2 * boxes],
              box[3 * boxes]);
}

int main(int argc, char** argv) try {
  if (argc % 3) throw std::runtime_error("usage: MODEL PREFIX [FILE DTYPE SHAPE]...");
  ffi::Module library = ffi::Module::LoadFromFile(argv[1]);
  auto vm = library->GetFunction("vm_load_executable").value()().cast<ffi::Module>();
  int pooled_allocator = 2;
  vm->GetFunction("vm_initialization").value()(int(kDLCPU), 0, pooled_allocator);
  ffi::Function model = vm->GetFunction("main").value();

  std::vector<Tensor> inputs;
  for (int i = 3; i < argc; i += 3) {
    inputs.push_back(read_tensor(argv[i], argv[i + 1], argv[i + 2]));
  }
  std::vector<ffi::AnyView> arguments(inputs.begin(), inputs.end());
  ffi::Any result;
  model.CallPacked(arguments.data(), arguments.size(), &result);

  int index = 0;
  for (const Tensor& output : result.cast<ffi::Array<Tensor>>()) {
    write_tensor(argv[2] + std::to_string(index++) + ".bin", output);
    bool is_float = ffi::DLDataTypeToString(output.dtype()) == "float32";
    if (is_float && output.ndim() == 3 && output.size(1) > 4) print_best_box(output);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
