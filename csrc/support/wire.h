// Named columns as bytes: how everything native reaches Python, in this process or the
// supervisor's. graphtrace/snapshots/wire.py reads it.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>

namespace graphtrace {

// Each section is its name, a NUL, a type letter, a 64-bit length, and that many bytes. An empty
// name ends the message.
class Wire {
 public:
  template <class Rows>
  class Table {
   public:
    Table(Wire& wire, std::string_view name, const Rows& rows)
        : wire_(wire), name_(name), rows_(rows) {}

    template <class Field, class Row>
    Table& operator()(const char* column, Field Row::* field) {
      char* out = wire_.begin(std::string(name_) + "." + column, letter<Field>(),
                              rows_.size() * sizeof(Field));
      for (const Row& row : rows_) {
        std::memcpy(out, &(row.*field), sizeof(Field));
        out += sizeof(Field);
      }
      return *this;
    }

   private:
    Wire& wire_;
    std::string_view name_;
    const Rows& rows_;
  };

  template <class Rows>
  Table<Rows> table(std::string_view name, const Rows& rows) {
    return {*this, name, rows};
  }

  template <class Number>
  Wire& number(std::string_view name, Number value) {
    std::memcpy(begin(name, letter<Number>(), sizeof value), &value, sizeof value);
    return *this;
  }

  // Each as a 32-bit length and its UTF-8.
  template <class Texts>
  Wire& texts(std::string_view name, const Texts& all) {
    size_t size = 0;
    for (const auto& each : all) size += sizeof(uint32_t) + each.size();
    char* out = begin(name, 's', size);
    for (const auto& each : all) {
      const auto length = static_cast<uint32_t>(each.size());
      std::memcpy(out, &length, sizeof length);
      std::memcpy(out + sizeof length, each.data(), length);
      out += sizeof length + length;
    }
    return *this;
  }

  Wire& text(std::string_view name, std::string_view value) {
    return texts(name, std::initializer_list<std::string_view>{value});
  }

  std::string end() {
    begin("", 's', 0);
    return std::move(bytes_);
  }

 private:
  // As Python's struct spells them. Ids become signed, so that kNone reads as -1.
  template <class Field>
  static constexpr char letter() {
    if (std::is_same_v<Field, bool>) return '?';
    if (std::is_same_v<Field, double>) return 'd';
    return sizeof(Field) == 1 ? 'B' : sizeof(Field) == 2 ? 'h' : sizeof(Field) == 4 ? 'i' : 'q';
  }

  char* begin(std::string_view name, char type, uint64_t size) {
    bytes_.append(name).append({'\0', type});
    bytes_.append(reinterpret_cast<const char*>(&size), sizeof size).append(size, '\0');
    return bytes_.data() + bytes_.size() - size;
  }

  std::string bytes_;
};

}  // namespace graphtrace
