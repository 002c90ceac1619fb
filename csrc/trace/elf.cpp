#include "trace/elf.h"

#include <dlfcn.h>
#include <elf.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <span>
#include <vector>

#include "support/hash_map.h"

namespace graphtrace::elf {
namespace {

constexpr std::string_view kDefiningLibrary = "libtorch_cpu";

class Library {
 public:
  explicit Library(const dl_phdr_info& info)
      : base(info.dlpi_addr), path(info.dlpi_name), segments(info.dlpi_phdr, info.dlpi_phnum) {
    for (const auto& segment : segments)
      if (segment.p_type == PT_DYNAMIC) dynamic_ = at<Elf64_Dyn>(segment.p_vaddr);
    strings_ = at<char>(entry(DT_STRTAB));
    symbols_ = at<Elf64_Sym>(entry(DT_SYMTAB));
  }

  bool is(std::string_view name) const {
    return path.substr(path.rfind('/') + 1).starts_with(name);
  }

  bool needs(std::string_view name) const {
    for (auto* each = dynamic_; each && each->d_tag != DT_NULL; ++each)
      if (each->d_tag == DT_NEEDED && text(each->d_un.d_val).starts_with(name)) return true;
    return false;
  }

  Range segment(Elf64_Word type, Elf64_Word flags, uintptr_t address) const {
    for (const auto& each : segments) {
      const Range range{base + each.p_vaddr, base + each.p_vaddr + each.p_memsz};
      if (each.p_type == type && (each.p_flags & flags) == flags && range.contains(address))
        return range;
    }
    return {};
  }

  // Only the hash table tells how many symbols there are: the last chain ends at the last one.
  std::span<const Elf64_Sym> symbols() const {
    if (!entry(DT_GNU_HASH)) return {symbols_, at<uint32_t>(entry(DT_HASH))[1]};
    const auto* table = at<uint32_t>(entry(DT_GNU_HASH));
    const uint32_t bucket_count = table[0], first_hashed = table[1];
    const uint32_t* buckets = table + 4 + 2 * table[2];
    uint32_t last = *std::max_element(buckets, buckets + bucket_count);
    if (last < first_hashed) return {};
    while (!(buckets[bucket_count + last - first_hashed] & 1)) ++last;
    return {symbols_, last + 1};
  }

  // Through the linkage table, or straight through the offset table, as with -fno-plt.
  std::vector<const Elf64_Rela*> calls() const {
    std::vector<const Elf64_Rela*> found;
    for (const Elf64_Rela& each : relocations(DT_JMPREL, DT_PLTRELSZ)) found.push_back(&each);
    // The relative ones come first, and are most of them.
    for (const Elf64_Rela& each : relocations(DT_RELA, DT_RELASZ).subspan(entry(DT_RELACOUNT)))
      if (const auto type = ELF64_R_TYPE(each.r_info);
          type == R_X86_64_GLOB_DAT || type == R_AARCH64_GLOB_DAT)
        found.push_back(&each);
    return found;
  }

  std::string_view text(size_t offset) const { return strings_ + offset; }
  const char* callee(const Elf64_Rela& call) const {
    return strings_ + symbols_[ELF64_R_SYM(call.r_info)].st_name;
  }

  uintptr_t base;
  std::string_view path;
  std::span<const Elf64_Phdr> segments;

 private:
  uintptr_t entry(Elf64_Sxword tag) const {
    for (auto* each = dynamic_; each && each->d_tag != DT_NULL; ++each)
      if (each->d_tag == tag) return each->d_un.d_val;
    return 0;
  }

  std::span<const Elf64_Rela> relocations(Elf64_Sxword table, Elf64_Sxword size) const {
    return {at<Elf64_Rela>(entry(table)), entry(size) / sizeof(Elf64_Rela)};
  }

  // glibc relocates some dynamic entries in place, and leaves others as offsets.
  template <class T>
  const T* at(uintptr_t address) const {
    return reinterpret_cast<const T*>(address < base ? base + address : address);
  }

  const Elf64_Dyn* dynamic_ = nullptr;
  const char* strings_;
  const Elf64_Sym* symbols_;
};

std::vector<Library> loaded_libraries() {
  std::vector<Library> found;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* list) {
        static_cast<std::vector<Library>*>(list)->emplace_back(*info);
        return 0;
      },
      &found);
  return found;
}

bool overwrite(const Library& library, void** slot, void* value) {
  const auto page_size = static_cast<uintptr_t>(getpagesize());
  const uintptr_t page = address_of(slot) & ~(page_size - 1);
  const bool sealed = library.segment(PT_GNU_RELRO, 0, address_of(slot)).end >= page + page_size;
  if (sealed && mprotect(reinterpret_cast<void*>(page), page_size, PROT_READ | PROT_WRITE))
    return false;
  __atomic_store_n(slot, value, __ATOMIC_RELEASE);
  if (sealed) mprotect(reinterpret_cast<void*>(page), page_size, PROT_READ);
  return true;
}

}  // namespace

Range code_segment(const void* address) {
  for (const Library& library : loaded_libraries())
    if (Range range = library.segment(PT_LOAD, PF_X, address_of(address)); range.end) return range;
  return {};
}

void for_each_export(std::string_view name,
                     const std::function<void(std::string_view, Range)>& visit) {
  for (const Library& library : loaded_libraries()) {
    if (!library.is(name)) continue;
    for (const Elf64_Sym& symbol : library.symbols()) {
      const uintptr_t start = library.base + symbol.st_value;
      if (ELF64_ST_TYPE(symbol.st_info) == STT_FUNC && symbol.st_shndx != SHN_UNDEF)
        visit(library.text(symbol.st_name), {start, start + symbol.st_size});
    }
  }
}

bool redirect_calls(std::string_view symbol, void* replacement, void** original, Callers callers) {
  const size_t compared = symbol.ends_with('*') ? symbol.size() - 1 : symbol.size() + 1;
  const uintptr_t in_python = address_of(dlsym(RTLD_DEFAULT, "Py_Initialize"));
  bool redirected = false;
  for (const Library& library : loaded_libraries()) {
    const bool is_caller = callers == Callers::kPython
                               ? library.segment(PT_LOAD, PF_X, in_python).end != 0
                               : library.is(kDefiningLibrary) || library.needs(kDefiningLibrary);
    const bool is_ourselves = library.segment(PT_LOAD, PF_X, address_of(replacement)).end != 0;
    if (!is_caller || is_ourselves) continue;
    for (const Elf64_Rela* each : library.calls()) {
      const Elf64_Rela& call = *each;
      if (std::strncmp(library.callee(call), symbol.data(), compared)) continue;
      // Not the slot's old value: with lazy binding that is a stub, which would rewrite the slot.
      if (!*original) *original = dlsym(RTLD_DEFAULT, library.callee(call));
      auto** slot = reinterpret_cast<void**>(library.base + call.r_offset);
      if (*original) redirected |= *slot == replacement || overwrite(library, slot, replacement);
    }
  }
  return redirected;
}

}  // namespace graphtrace::elf
