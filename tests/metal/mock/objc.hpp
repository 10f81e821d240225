// This is enough of the Objective-C runtime for metal-cpp's messages to reach C++ functions. It ends the process on a
// breach of Cocoa's rules: a message to a freed object, a selector that the receiver lacks, or an autorelease with no
// pool.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <utility>

namespace anyattn::mock {

[[noreturn]] void violate(const std::string& rule);

inline void require(bool holds, const char* rule) {
  if (!holds) violate(rule);
}

struct Selector {
  void (*method)() = nullptr;  // It comes first, because objc_msgSend jumps through it.
  std::string name;
};

struct Body {
  Body() = default;
  Body(const Body&) = delete;
  Body& operator=(const Body&) = delete;
  virtual ~Body() = default;
};

// An `id` points to an Object. It outlives its body, so that a late message is noticed.
struct Object {
  std::unique_ptr<Body> body;
  std::atomic<int> references = 1;

  template <class Kind>
  [[nodiscard]] Kind& as() const {
    require(body != nullptr, "a message went to an object that was freed");
    auto* kind = dynamic_cast<Kind*>(body.get());
    require(kind != nullptr, "a message went to an object of the wrong class");
    return *kind;
  }
};

// The object has one reference, which is the caller's.
Object* adopt(std::unique_ptr<Body> body);

template <class Kind, class... Arguments>
Object* make(Arguments&&... arguments) {
  return adopt(std::make_unique<Kind>(std::forward<Arguments>(arguments)...));
}

Object* autoreleased(Object* object);

using Strong = std::shared_ptr<Object>;
Strong retained(Object* object);

Selector* selector(const char* name);

// `method` is a lambda without captures, of the receiver, the selector and the arguments.
template <class Method>
void define(const char* name, Method method) {
  selector(name)->method = reinterpret_cast<void (*)()>(+method);
}

template <class Result = Object*, class... Arguments>
Result send(Object* receiver, const char* name, Arguments... arguments) {
  Selector* sent = selector(name);
  return reinterpret_cast<Result (*)(Object*, Selector*, Arguments...)>(sent->method)(receiver, sent, arguments...);
}

// A message to this class's `alloc` gives what `allocate` makes.
void define_class(const char* name, Object* (*allocate)());

// These stand in for Foundation.
Object* new_string(std::string text);
const std::string& text_of(const Object* string);
Object* new_error(long code, std::string description);
Object* new_array(Strong element);

}  // namespace anyattn::mock
