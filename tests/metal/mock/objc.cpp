#include "tests/metal/mock/objc.hpp"

#include <cstdlib>
#include <deque>
#include <iostream>
#include <map>
#include <mutex>
#include <vector>

#include "tests/metal/mock/control.hpp"

// A message to nil gives zero. Any other goes to its selector's method with the arguments untouched.
asm(R"(
  .pushsection .text
  .globl objc_msgSend, objc_msgSend_fpret, objc_msgSend_stret
  .type objc_msgSend, @function
  .type objc_msgSend_fpret, @function
  .type objc_msgSend_stret, @function
objc_msgSend:
objc_msgSend_fpret:
  test %rdi, %rdi
  jz 1f
  jmp *(%rsi)
1:
  xor %eax, %eax
  pxor %xmm0, %xmm0
  ret
objc_msgSend_stret:
  jmp *(%rdx)
  .popsection
)");

namespace anyattn::mock {
namespace {

struct Class final : Body {
  Object* (*allocate)() = nullptr;
};

struct String final : Body {
  explicit String(std::string content) : text(std::move(content)) {}
  std::string text;
};

struct Error final : Body {
  Error(long number, std::string text) : code(number), description(std::move(text)) {}
  long code;
  std::string description;
};

struct Array final : Body {
  explicit Array(Strong only) : element(std::move(only)) {}
  Strong element;
};

struct Pool;
thread_local Pool* innermost_pool = nullptr;
std::atomic<int> live = 0;

void release(Object* object) {
  require(object->body != nullptr, "an object was released once too often");
  if (--object->references > 0) return;
  object->body.reset();
  --live;
}

struct Pool final : Body {
  ~Pool() override {
    require(innermost_pool == this, "autorelease pools ended out of order");
    for (Object* object : objects) release(object);
    innermost_pool = outer;
  }

  Pool* outer = std::exchange(innermost_pool, this);
  std::vector<Object*> objects;
};

Object* class_named(const char* name) {
  static auto* const classes = new std::map<std::string, Object>;
  Object& object = (*classes)[name];
  if (!object.body) object.body = std::make_unique<Class>();
  return &object;
}

void define_foundation() {
  define_class("NSAutoreleasePool", [] { return make<Pool>(); });
  define("alloc", [](Object* self, Selector*) {
    require(self->as<Class>().allocate != nullptr, "the mock lacks a class");
    return self->as<Class>().allocate();
  });
  define("init", [](Object* self, Selector*) { return self; });
  define("retain", [](Object* self, Selector*) {
    require(self->body != nullptr, "a freed object was retained");
    ++self->references;
    return self;
  });
  define("release", [](Object* self, Selector*) { release(self); });
  define("stringWithCString:encoding:",
         [](Object*, Selector*, const char* text) { return autoreleased(new_string(text)); });
  define("UTF8String", [](Object* self, Selector*) { return text_of(self).c_str(); });
  define("code", [](Object* self, Selector*) { return self->as<Error>().code; });
  define("localizedDescription",
         [](Object* self, Selector*) { return autoreleased(new_string(self->as<Error>().description)); });
  define("count", [](Object* self, Selector*) -> size_t { return self->as<Array>().element ? 1 : 0; });
  define("objectAtIndex:", [](Object* self, Selector*, size_t index) {
    require(index == 0, "an index is past the end of its array");
    return self->as<Array>().element.get();
  });
}

const bool kHasFoundation = (define_foundation(), true);

}  // namespace

void violate(const std::string& rule) {
  std::cerr << "Mock Metal: " << rule << '\n';
  std::abort();
}

int live_objects() { return live; }

Object* adopt(std::unique_ptr<Body> body) {
  static std::mutex mutex;
  static auto* const all = new std::deque<Object>;
  const std::scoped_lock lock(mutex);
  ++live;
  all->emplace_back().body = std::move(body);
  return &all->back();
}

Object* autoreleased(Object* object) {
  require(innermost_pool != nullptr, "an object was autoreleased with no pool in place");
  return innermost_pool->objects.emplace_back(object);
}

Strong retained(Object* object) {
  require(object != nullptr && object->body != nullptr, "an argument is nil, or was freed");
  ++object->references;
  return {object, release};
}

Selector* selector(const char* name) {
  static auto* const selectors = new std::map<std::string, Selector>;
  const auto unknown = +[](Object*, Selector* sent) { violate("no method for " + sent->name); };
  return &selectors->try_emplace(name, Selector{reinterpret_cast<void (*)()>(unknown), name}).first->second;
}

void define_class(const char* name, Object* (*allocate)()) { class_named(name)->as<Class>().allocate = allocate; }

Object* new_string(std::string text) { return make<String>(std::move(text)); }
const std::string& text_of(const Object* string) { return string->as<String>().text; }
Object* new_error(long code, std::string description) { return make<Error>(code, std::move(description)); }
Object* new_array(Strong element) { return make<Array>(std::move(element)); }

// NOLINTBEGIN(readability-identifier-naming, misc-use-internal-linkage): These are Apple's names.
extern "C" {
Selector* sel_registerName(const char* name) { return selector(name); }
Object* objc_lookUpClass(const char* name) { return class_named(name); }
Object* objc_autoreleasePoolPush() { return make<Pool>(); }
void objc_autoreleasePoolPop(Object* pool) { release(pool); }
Object* objc_getProtocol(const char* /*name*/) { return nullptr; }
}
// NOLINTEND(readability-identifier-naming, misc-use-internal-linkage)

}  // namespace anyattn::mock
