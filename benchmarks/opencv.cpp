// Drives OpenCV's DPM cascade, which its Python wheel cannot call, or its rigid HOG person
// detector. For the benchmark alone.
//
// Usage: opencv MODEL.xml | opencv hog
// For each image path on standard input, prints one line: the seconds that detection took,
// then "x1 y1 x2 y2 score" for each detection.
#include <chrono>
#include <iostream>
#include <string>

#include <opencv2/dpm.hpp>
#include <opencv2/imgcodecs.hpp>
#include <opencv2/objdetect.hpp>

using Found = std::vector<cv::dpm::DPMDetector::ObjectDetection>;

Found detect_rigid(const cv::HOGDescriptor& hog, const cv::Mat& image) {
  std::vector<cv::Rect> windows;
  std::vector<double> scores;
  hog.detectMultiScale(image, windows, scores, -0.5, {8, 8}, {32, 32}, 1.05, 0);
  Found found;
  for (size_t i = 0; i < windows.size(); ++i) {
    // The 64 x 128 window has a margin of 16 pixels above and below a person, and about 12 beside.
    cv::Rect box = windows[i];
    cv::Point margin(box.width * 12 / 64, box.height * 16 / 128);
    found.emplace_back(cv::Rect(box.tl() + margin, box.br() - margin), scores[i]);
  }
  return found;
}

int main(int, char** argv) {
  bool rigid = std::string(argv[1]) == "hog";
  cv::HOGDescriptor hog;
  hog.setSVMDetector(cv::HOGDescriptor::getDefaultPeopleDetector());
  auto parts = rigid ? nullptr : cv::dpm::DPMDetector::create({argv[1]});
  for (std::string path; std::getline(std::cin, path);) {
    cv::Mat image = cv::imread(path);
    Found found;
    auto start = std::chrono::steady_clock::now();
    if (rigid) {
      found = detect_rigid(hog, image);
    } else {
      parts->detect(image, found);
    }
    std::cout << std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    for (const auto& object : found) {
      const cv::Rect& box = object.rect;
      std::cout << ' ' << box.x << ' ' << box.y << ' ' << box.br().x << ' ' << box.br().y << ' '
                << object.score;
    }
    std::cout << std::endl;
  }
}
